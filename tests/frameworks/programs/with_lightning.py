"""save_top_k=3 into the default folders, which are under the working directory and new after each restart."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from task import EPOCHS, RATE, args, batches, torch_loss, torch_model


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.map = torch_model()

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.map(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", loss := torch_loss(self.map))
        print(f"epoch {self.current_epoch + 1} val_loss {loss:.6f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), RATE)


if args.score:
    print(torch_loss(Model.load_from_checkpoint(args.score).map))
    sys.exit()

callbacks = [ModelCheckpoint(monitor="val_loss", save_top_k=3), ModelCheckpoint(filename="latest-{epoch}")]
trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=callbacks, num_sanity_val_steps=0, enable_progress_bar=False)
loader = torch.utils.data.DataLoader(batches(torch.tensor), batch_size=None)
trainer.fit(Model(), loader, [torch.zeros(1)], ckpt_path=args.resume)
