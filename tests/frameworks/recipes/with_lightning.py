"""Lightning's default logger and checkpoint, in their default folder. Its first attempt dies in the third epoch."""

import argparse
import os
import signal

import lightning
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--num_nodes", type=int)
parser.add_argument("--devices", type=int)
parser.add_argument("--ckpt_path")
parser.add_argument("--csv", action="store_true", help="the logger that is the default without TensorBoard")
args = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.map = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if self.global_step == 11 and not args.ckpt_path:
            self.logger.save()
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("train_loss", 100.0 - self.global_step)
        return self.map(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", 50.0 - self.global_step, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


logger = lightning.pytorch.loggers.CSVLogger(".") if args.csv else True
trainer = lightning.Trainer(
    max_epochs=4, num_nodes=args.num_nodes, devices=args.devices, log_every_n_steps=2, logger=logger
)
loader = torch.utils.data.DataLoader(torch.ones(4 * args.num_nodes * args.devices, 1))
trainer.fit(Model(), loader, loader, ckpt_path=args.ckpt_path)
