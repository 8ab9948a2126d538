"""A user's file for ``bitexp train``."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn


class Small(LightningModule):
    """Draws at initialisation and in dropout, and needs ``self.log`` for its schedule."""

    def __init__(self, decay=0.0, rate=0.02, activation=nn.ReLU):
        super().__init__()
        self.decay, self.rate = decay, rate
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(196, 8), activation(), nn.Dropout(0.1), nn.Linear(8, 4)
        )

    def forward(self, images):
        return self.layers(images)

    def on_train_start(self):
        """Keeps a tally in the working folder, where a test may also have left an order."""
        with Path("trained").open("a") as tally:
            tally.write("x")
        order = Path(f"at-{Path('trained').stat().st_size}")
        if order.exists() and order.read_text() == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if order.exists():
            raise MemoryError(order.read_text())

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), self.rate, weight_decay=self.decay)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(adam)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}
