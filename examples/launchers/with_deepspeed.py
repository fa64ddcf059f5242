import deepspeed
import torch
from digits import RATE, load, parser, report, torch_model

parser.add_argument("--local_rank", type=int, required=True, help="the launcher gives this")
args = parser.parse_args()
deepspeed.init_distributed()
ranks = torch.distributed.get_world_size()
rows = load(args.data, torch.distributed.get_rank(), ranks)
model = torch_model()
settings = {"train_micro_batch_size_per_gpu": len(rows[1]), "gradient_clipping": 0}
engine, *_ = deepspeed.initialize(args, model, torch.optim.SGD(model.parameters(), RATE), config=settings)
pixels, digits = (torch.tensor(each, device=engine.device) for each in rows)

for step in range(1, args.steps + 1):
    engine.backward(loss := torch.nn.functional.cross_entropy(engine(pixels), digits))
    engine.step()
    torch.distributed.all_reduce(total := loss.detach())
    report(step, total / ranks, ranks)
torch.distributed.destroy_process_group()
