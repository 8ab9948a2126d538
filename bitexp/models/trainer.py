"""A Lightning Trainer that writes nothing, prints nothing and passes interruptions on."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng

from bitexp.devices import gpus_of


@contextmanager
def quiet_trainer(
    device: str, *, epochs: int = 1, callbacks: Sequence[Callback] = ()
) -> Iterator[Trainer]:
    """A Trainer for one job on one device. Only with callbacks does ``self.log`` work in it."""
    where = torch.device(device)
    gpus = gpus_of(where)
    # Lightning's two packages share their messages, under the name of the one imported last.
    loggers = map(logging.getLogger, ("lightning.pytorch", "pytorch_lightning"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        # After seed_everything, every Trainer run would set the process's seeds again.
        with (
            warnings.catch_warnings(),
            isolate_rng(include_cuda=False),
            torch.random.fork_rng(gpus),
            # The Trainer makes its GPU the current one, and leaves it so.
            torch.cuda.device(where) if gpus else nullcontext(),
        ):
            warnings.filterwarnings("ignore", module="lightning")
            trainer = Trainer(
                accelerator=where.type,
                devices=gpus or 1,
                # Without this, Lightning takes a SLURM allocation for a distributed job.
                plugins=[LightningEnvironment()],
                barebones=not callbacks,
                callbacks=list(callbacks),
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                num_sanity_val_steps=0,
                inference_mode=False,
                max_epochs=epochs,
            )
            yield trainer
            # While predicting, Lightning notes the signal and carries on.
            if trainer.received_sigterm:
                raise SIGTERMException
    except SIGTERMException:
        # Lightning's would exit with status 0.
        raise SystemExit(143) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
