import tensorflow as tf
from digits import RATE, ROWS, load, parser, report

args = parser.parse_args()
strategy = tf.distribute.MultiWorkerMirroredStrategy()
ranks = strategy.num_replicas_in_sync
rows = strategy.experimental_distribute_values_from_function(
    lambda replica: tuple(map(tf.constant, load(args.data, replica.replica_id_in_sync_group, ranks)))
)
with strategy.scope():
    weights = tf.Variable(tf.zeros((64, 10)), aggregation=tf.VariableAggregation.SUM)


def learn(pixels, digits):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(digits, pixels @ weights)) / ROWS
    weights.assign_sub(RATE * tape.gradient(loss, weights))
    return loss


@tf.function
def take_a_step():
    return strategy.reduce("sum", strategy.run(learn, rows), axis=None)


for step in range(1, args.steps + 1):
    report(step, take_a_step(), ranks)
