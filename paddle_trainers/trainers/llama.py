"""The trainer for causal language models.

It is the base trainer with one task. `BaseTrainer` (base.py) has the loops: it plans the steps, accumulates, times,
logs, saves and resumes. `CausalLMTask` (tasks/causal_lm.py) has the loss, the predictions and the scores.
"""

from typing_extensions import Unpack

from paddle_trainers.errors import UserError
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.inherited import mention_label_smoothing
from paddle_trainers.trainers.signature import TrainerKwargs, shows_trainer_kwargs


class LlamaTrainer(BaseTrainer):
    """Fine-tunes a causal language model. Takes `do_generation`, then the arguments of PaddleNLP's Trainer by name.

    A dataset is a path or rows of text, as `finetune` takes them, or rows of `input_ids` and `labels`. Such labels must
    already be shifted: position t holds token t + 1, or -100. With `lora` in FinetuneArguments, a model without LoRA
    gets it, in place. The learning rate warms up, then falls linearly to a tenth. Each log has the loss, the perplexity
    and the speed, and training ends with a benchmark record.

    With `do_generation`, evaluation also writes up to `args.tgt_length` new tokens for each row, and scores them with
    ROUGE and BLEU. Rows of tokens then hold the prompts in `input_ids` and the references in `labels`.
    """

    task_type: type[Task] = CausalLMTask

    @shows_trainer_kwargs
    def __init__(self, do_generation: bool = False, **trainer_kwargs: Unpack[TrainerKwargs]) -> None:
        if not isinstance(do_generation, bool | int):
            raise UserError("LlamaTrainer's first argument is do_generation. Pass the model by name: model=model.")
        super().__init__(**trainer_kwargs)
        self.do_generation = do_generation or self._inputs.keys_ask_for_generation()
        if self.train_dataset is not None:
            mention_label_smoothing(self.args)
