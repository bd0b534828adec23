"""The entry point that vLLM calls in each of its processes."""

from ctx2lora.integrations.activation import VARIABLE, activate, build_key, chosen_parts


def register() -> None:
    if not chosen_parts():
        return
    from vllm import envs

    # vLLM hashes these into the key of its compile cache.
    envs.environment_variables[VARIABLE] = build_key
    activate("vllm", "0.32, 0.35 and 0.36")
