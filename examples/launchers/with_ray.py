import numpy as np
import ray
from digits import RATE, ROWS, load, parser, report
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote
class Shard:
    def __init__(self, pixels, digits):
        self.pixels, self.wanted = pixels, np.eye(10)[digits]

    def loss_and_gradient(self, weights):
        chances = np.exp(self.pixels @ weights)
        chances /= chances.sum(1, keepdims=True)
        return -np.log(chances[self.wanted == 1]).sum() / ROWS, self.pixels.T @ (chances - self.wanted) / ROWS


args = parser.parse_args()
ray.init()
nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
shards = [
    Shard.options(scheduling_strategy=node).remote(*load(args.data, index, len(nodes)))
    for index, node in enumerate(nodes)
]

weights = np.zeros((64, 10))
for step in range(1, args.steps + 1):
    losses, gradients = zip(*ray.get([shard.loss_and_gradient.remote(weights) for shard in shards]), strict=True)
    weights = weights - RATE * sum(gradients)
    report(step, sum(losses), len(shards))
