import torch
from accelerate import Accelerator
from digits import RATE, load, parser, report, torch_model

args = parser.parse_args()
accelerator = Accelerator()
rows = load(args.data, accelerator.process_index, accelerator.num_processes)
pixels, digits = (torch.tensor(each, device=accelerator.device) for each in rows)
model = torch_model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))

for step in range(1, args.steps + 1):
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.cross_entropy(model(pixels), digits))
    optimizer.step()
    report(step, accelerator.reduce(loss.detach(), "mean"), accelerator.num_processes)
accelerator.end_training()
