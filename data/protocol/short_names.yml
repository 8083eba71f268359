# What pages and figures call a model or dataset. Tables' data and the provenance keep the ids.
laion/CLIP-ViT-B-32-laion2B-s34B-b79K: OpenCLIP
google/siglip-base-patch16-224: SigLIP
google/siglip2-base-patch16-224: SigLIP 2
HuggingFaceTB/SmolVLM-256M-Instruct: SmolVLM-256M
HuggingFaceTB/SmolVLM-500M-Instruct: SmolVLM-500M
fairface: FairFace
social-counterfactuals: SocialCounterfactuals
cultural-counterfactuals: Cultural Counterfactuals
