"""transformers as a program has it that has never imported lowprec."""


def read_as_stock_transformers(monkeypatch):
    from transformers import CompressedTensorsConfig, Mxfp4Config
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "compressed-tensors", CompressedTensorsConfig)
    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "mxfp4", Mxfp4Config)
