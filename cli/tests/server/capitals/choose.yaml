# Compares the log probabilities of the cities.
include: common.yaml
task: choose
output_type: multiple_choice
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
