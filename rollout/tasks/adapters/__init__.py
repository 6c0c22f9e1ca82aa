"""An `Environment` for each form of task. `registry.load_task` chooses among them."""
