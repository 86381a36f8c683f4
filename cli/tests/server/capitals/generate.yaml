include: common.yaml
task: generate
output_type: generate_until
doc_to_target: " {{cities[answer]}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 4
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
