import os

import lightning
import torch
from digits import RATE, ROWS, load, parser, report, torch_model


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch_model()

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.linear(batch[0]), batch[1])
        report(self.global_step + 1, self.all_gather(loss).mean(), self.trainer.world_size)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


args = parser.parse_args()
trainer = lightning.Trainer(
    num_nodes=int(os.environ.get("TRAINFLOW_NUM_NODES", "1")),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    max_steps=args.steps,
    barebones=True,
)
table = torch.utils.data.TensorDataset(*map(torch.tensor, load(args.data)))
trainer.fit(Model(), torch.utils.data.DataLoader(table, batch_size=ROWS))
