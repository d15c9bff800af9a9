from llm_training.loading import (
    load,
    load_frozen,
    logger,
    open_named,
    open_reference,
    open_source,
    quiet_peft,
    with_adapter_merged,
)
