"""Imported once by the card's fork server. Nothing here may touch CUDA, since a fork could then not use it."""

import gc
from unittest import mock

import trainyard.quick_imports

import torch

with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
    import peft.utils.transformers_weight_conversion  # noqa: F401
    import torch._dynamo.backends.debugging
    import torch.utils.tensorboard
    import transformers.models.llama.modeling_llama

    import scripts.edit_speech
    import scripts.train_cosyvoice
    import scripts.train_graphdoc
    import scripts.train_linenet
    import scripts.train_ppo  # noqa: F401
    import tests.on_card  # noqa: F401
    from tests import warm_up
    from tests.simulated_card.install import install
    from training.engines import cpu_tuning

    install()
    warm_up.fill_caches()
    warm_up.skip_syncing()

for answer in vars(transformers.utils.import_utils).values():  # what it has learned of the devices is not true
    if hasattr(answer, "cache_clear") and "torch_" in answer.__name__:
        answer.cache_clear()
cpu_tuning.keep_freed_memory()  # each stand-in kernel makes its result anew in host memory
gc.freeze()
