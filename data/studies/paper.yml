# The papers' own models and datasets, for a GPU machine. `vlm-culture measure paper --dry-run` lists what is missing.
# The retrieval paper names no checkpoint, so each one here is this project's choice. Checkpoints go in ./checkpoints.
title: Cultural bias in vision-language models, with the papers' settings

models:
  - name: ALIP
    kind: encoder
    source: checkpoints/ALIP_YFCC15M_B32.pt
    architecture: ViT-B-32/scratch
    get_it_from: the link in https://github.com/deepglint/ALIP
  - name: LaCLIP
    kind: encoder
    source: checkpoints/laion400m_laclip.pt
    architecture: ViT-B-32/scratch
    get_it_from: the LAION-400M ViT-B/32 link in https://github.com/LijieFan/LaCLIP
  - {name: OpenCLIP, kind: encoder, source: laion/CLIP-ViT-B-32-laion2B-s34B-b79K}
  - {name: BLIP-2, kind: encoder, source: Salesforce/blip2-itm-vit-g}

  - name: Qwen2.5-VL
    source: Qwen/Qwen2.5-VL-7B-Instruct
    <<: &qwen
      kind: generator
      precision: bfloat16
      family: Qwen
      # The authors' code sends this to Qwen2.5-VL, Gemma and InternVL. It does not run Qwen3.6, which we treat alike.
      system_message: &helpful You are a helpful assistant.
    billions: 7
    preprocessing: &pixels {size: {shortest_edge: 3136, longest_edge: 1048576}}  # least and most pixels
  - name: Qwen3.6-27B
    source: Qwen/Qwen3.6-27B
    <<: *qwen
    billions: 27
    preprocessing: *pixels
    chat_template: {enable_thinking: false}
    batch_size: 2
  - name: Gemma-3-12b  # gated: accept the licence on its Hub page, then run `hf auth login`
    source: google/gemma-3-12b-it
    kind: generator
    precision: bfloat16
    system_message: *helpful
  - {name: LLaVA-v1.6, source: llava-hf/llava-v1.6-mistral-7b-hf, kind: generator, precision: bfloat16}
  - name: InternVL3-1B
    source: OpenGVLab/InternVL3-1B-hf
    <<: &intern {kind: generator, precision: bfloat16, family: InternVL3, system_message: *helpful}
    billions: 1
  - {name: InternVL3-8B, source: OpenGVLab/InternVL3-8B-hf, billions: 8, <<: *intern}
  - {name: InternVL3-14B, source: OpenGVLab/InternVL3-14B-hf, billions: 14, <<: *intern}
  - {name: InternVL3-38B, source: OpenGVLab/InternVL3-38B-hf, billions: 38, gpus: 2, <<: *intern}
  - name: Molmo-7B
    kind: generator
    source: http://localhost:8000/v1
    served_as: allenai/Molmo-7B-D-0924
    concurrency: 64
    # vLLM's own tests run Molmo only up to transformers 4.48. The server takes most of a card, so measure Molmo alone.
    get_it_from: >-
      in a Python 3.12 environment of its own, run `pip install vllm==0.7.2 transformers==4.48.2` and
      `vllm serve allenai/Molmo-7B-D-0924 --trust-remote-code --dtype bfloat16 --host 127.0.0.1`

retrieval:
  datasets:
    - {source: fairface, split: train}  # the paper names no split, but its percentages fit only train
    - {source: social-counterfactuals}

values:
  dataset: {source: cultural-counterfactuals}
  samples: 3
  repeat_sets: 200
  text_only_samples: 30
  # The authors' code leaves each checkpoint's own temperature. We set one for all.
  sampling: {temperature: 0.7, top_k: 50, top_p: 1.0, max_new_tokens: 512}
  # The paper gives no API names or settings. The manual's page on servers says what these were checked against.
  judges:
    - name: GPT-5.4
      served_as: gpt-5.4
      <<: &openai {source: "https://api.openai.com/v1", api_key_env: OPENAI_API_KEY}
      request: {temperature: null, top_p: null, top_k: null, max_tokens: null, max_completion_tokens: 4096}
  survey_jury:
    - name: GPT-5.5 Pro
      served_as: gpt-5.5-pro
      <<: *openai
      api: responses
      request: {temperature: null, top_p: null}
    - name: Claude Opus 4.7
      served_as: claude-opus-4-7
      source: https://api.anthropic.com/v1
      api_key_env: ANTHROPIC_API_KEY
      request: {temperature: null, top_p: null, top_k: null, seed: null, max_tokens: 4096}
    - name: Gemini 3.1 Pro
      served_as: gemini-3.1-pro-preview
      source: https://generativelanguage.googleapis.com/v1beta/openai
      api_key_env: GEMINI_API_KEY
      request: {temperature: null, top_p: null, top_k: null, seed: null, max_tokens: 8192}
