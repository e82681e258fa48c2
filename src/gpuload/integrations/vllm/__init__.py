"""`vllm serve --load-format gpuload`. vLLM finds `register` through an entry point."""


def register() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from gpuload.integrations.vllm.loader import GpuloadModelLoader

    register_model_loader("gpuload")(GpuloadModelLoader)
