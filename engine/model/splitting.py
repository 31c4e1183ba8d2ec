from chairlift.engine.model.tensor_parallel import split_config as split_config
