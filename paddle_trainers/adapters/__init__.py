"""Small trainable additions to a frozen model: LoRA, bottleneck adapters, and fusions of those.

manage.py       the calls that users make; build.py makes the layers that they ask for
modules.py      `Adapters`, the sublayer in which a model keeps them by name
composition.py  which of them run, and how they combine
sites.py        where in a model they run; context.py runs them there
lora.py, layers.py   the layers themselves
"""
