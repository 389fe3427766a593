"""From a task's settings to its datasets. `finetune`, `load_data` and the trainers all read their data here."""
