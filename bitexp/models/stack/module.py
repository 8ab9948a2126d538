"""The Lightning module that trains a stack of networks."""

from collections.abc import Callable
from itertools import count

from lightning.pytorch import LightningModule

from bitexp.models.stack.epochs import Form
from bitexp.models.stack.network import Network
from bitexp.models.trainer import quiet_trainer


class NetworkStack(LightningModule):
    """Each step advances every live network by an epoch, and retires those that are done.

    A step is an epoch, not a batch, because Lightning's own cost for a step is more than a batch's.
    ``after_epoch`` gets the networks that have just retired and those that go on.
    """

    def __init__(
        self,
        form: Form,
        networks: list[Network],
        after_epoch: Callable[[list[Network], list[Network]], None],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.form, self.live, self.after_epoch = form, networks, after_epoch

    def configure_optimizers(self) -> None:
        """Adam is part of the form's operation."""

    def training_step(self, _: int) -> None:
        """One epoch of every live network."""
        self.form.advance(self.live)
        images = len(self.form.labels)
        retired = [network for network in self.live if network.is_done(images)]
        self.live = [network for network in self.live if not network.is_done(images)]
        self.after_epoch(retired, self.live)
        self.trainer.should_stop = not self.live

    def fit(self, device: str) -> None:
        """Trains until every network is done."""
        with quiet_trainer(device) as trainer:
            trainer.fit(self.train(), count())
