import jax
import jax.numpy as jnp
from digits import RATE, load, parser, report
from jax.sharding import Mesh, NamedSharding, PartitionSpec

args = parser.parse_args()
jax.distributed.initialize()
by_row = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
rows = load(args.data, jax.process_index(), jax.process_count())
pixels, digits = (jax.make_array_from_process_local_data(by_row, each) for each in rows)


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights, pixels, digits):
    return -(jax.nn.log_softmax(pixels @ weights) * jax.nn.one_hot(digits, 10)).sum(1).mean()


weights = jnp.zeros((64, 10))
for step in range(1, args.steps + 1):
    loss, gradient = loss_and_gradient(weights, pixels, digits)
    weights = jax.block_until_ready(weights - RATE * gradient)
    report(step, loss, jax.process_count())
