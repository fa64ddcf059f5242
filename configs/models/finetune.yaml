description: Fine-tunes a pretrained encoder to tell topics apart, with the Hugging Face Trainer. Downloads 90 MB
code: ../../examples/finetune
data:
  topics: ../../examples/data/topics.csv
params:
  model: {default: sentence-transformers/all-MiniLM-L6-v2, description: "A name on the Hugging Face Hub, or a folder"}
  epochs: {default: 6, minimum: 1}
  learning_rate: {default: 1e-4, minimum: 0, description: Peak step size of AdamW}
command: >-
  python train.py --data {{ data.topics }} --model {{ params.model }} --output {{ output_dir }}
  --epochs {{ params.epochs }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  accuracy: {key: eval_accuracy, goal: max}
  loss: {key: eval_loss, goal: min}
promote: {metric: accuracy, threshold: 0.8}
