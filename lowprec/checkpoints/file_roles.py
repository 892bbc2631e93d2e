"""What each file of a model's folder is for, by its name."""

from fnmatch import fnmatchcase

from lowprec.checkpoints.files import CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG, WEIGHTS


class Role:
    def __init__(self, *globs: str) -> None:
        self.globs = globs

    def __contains__(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.globs)


# What `save` writes, or would contradict.
CHECKPOINT = Role(CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, WEIGHTS, INDEX, "model-*-of-*.safetensors")
# These make sense only together.
TOKENIZER = Role(
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
)
# Loaders read these too, so they must be those of the weights beside them.
SETTINGS = Role("*_config.json", "chat_template.*", "modeling_*.py", "configuration_*.py", *TOKENIZER.globs)
# The same weights for other frameworks, and the state of a training run. A reader might prefer the former.
OTHER_WEIGHTS = Role(
    "pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model.ot",
    "model.*.safetensors",
    "model.safetensors*",
    "consolidated*",
    "params.json",
    "adapter_config.json",
    "adapter_model.*",
    "*.gguf",
    "*.onnx",
    "*.onnx_data",
    "*.tflite",
    "*.nemo",
    "optimizer.*",
    "scheduler.pt",
    "rng_state*.pth",
)
OTHER_WEIGHTS_FOLDERS = Role(
    "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*", "global_step*"
)
