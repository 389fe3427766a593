"""Small trainable additions to a frozen model: LoRA, bottleneck adapters, and fusions of those.

manage.py       the calls that users make; build.py makes the layers that they ask for
modules.py      `Adapters`, the sublayer in which a model keeps them by name
composition.py  which of them run, and how they combine
sites.py        where in a model they run; context.py runs them there
layers.py       bottlenecks and fusions
lora.py         `add_lora`; layer_names.py finds its layers, and merge.py folds them into the model
sizes.py        how many weights each kind would have, without making them
stand_in.py     the base of lora_layers.py and token_rows.py, whose layers take the place of the model's own
vocabulary.py   the embedding and the head; untrained.py finds rows in them that pretraining never reached
wrappers.py     PaddleNLP's own LoRAModel and PrefixModelForCausalLM
"""
