# Asks whether the answer has the likeliest token at each place.
include: common.yaml
task: continue
output_type: loglikelihood
doc_to_target: " {{cities[answer]}}"
metric_list:
  - metric: acc
