# GSM8K, with its working and its answer in tags of their own.
task: sft
input: hf:openai/gsm8k
dataset_config: main
output: out/gsm8k
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
max_target_length: 1024
prompt_template: "Solve this problem. {question}"
reasoning_separator: "####"
completion_template: "<reasoning>{reasoning}</reasoning>\n<answer>{answer}</answer>"
