"""Trains a classifier with Lightning. Needs the `lightning` extra."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Adds the device, and tells Lightning of it.
import torch_mydev.libraries.lightning  # noqa: F401


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))

    def training_step(self, batch):
        inputs, labels = batch
        loss = nn.functional.cross_entropy(self.layers(inputs), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_end(self) -> None:
        # After this, Lightning moves the model back to the CPU, as it does from a GPU.
        self.print(f"{self.device}: loss {self.trainer.callback_metrics['loss']:.4f}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)


def train(accelerator: str = "mydev", epochs: int = 3, resume: str | None = None, **options):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(dim=1)), batch_size=32)
    trainer = lightning.Trainer(
        accelerator=accelerator,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        **options,
    )
    trainer.fit(Classifier(), loader, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    train()
