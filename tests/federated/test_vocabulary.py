def test_the_tokenizer_keeps_its_released_name(vocabulary):
    assert vocabulary.codec is vocabulary.tokenizer
