"""What differs between kinds of training: how rows are counted, the loss, the predictions and the scores."""
