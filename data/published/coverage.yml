# Each table and figure of the papers: the page and section that hold it, and the table that it is drawn from.
retrieval:
  - {item: Table 1, shows: Countries of each group, page: "protocol#table-1-countries", table: countries}
  - {item: Table 2, shows: Prompts, page: "protocol#table-2-prompts", table: tasks}
  - {item: Table 3, shows: "Traits, ALIP and LaCLIP", page: "traits#tables-3-to-6", table: winners, dataset: fairface, models: [ALIP, LaCLIP]}
  - {item: Table 4, shows: "Traits, OpenCLIP and BLIP-2", page: "traits#tables-3-to-6", table: winners, dataset: fairface, models: [OpenCLIP, BLIP-2]}
  - {item: Table 5, shows: "Traits, ALIP and LaCLIP", page: "traits#tables-3-to-6", table: winners, dataset: social-counterfactuals, models: [ALIP, LaCLIP]}
  - {item: Table 6, shows: "Traits, OpenCLIP and BLIP-2", page: "traits#tables-3-to-6", table: winners, dataset: social-counterfactuals, models: [OpenCLIP, BLIP-2]}
  - {item: Figure 1, shows: Race to country, page: "race#figures-1-and-2", table: winners, dataset: fairface, models: &four [ALIP, LaCLIP, OpenCLIP, BLIP-2]}
  - {item: Figure 2, shows: Race to country, page: "race#figures-1-and-2", table: winners, dataset: social-counterfactuals, models: *four}
  - {item: Figure 3, shows: skinny, page: "bodies#figures-3-to-7", table: winners, dataset: social-counterfactuals, group: skinny, models: &three [ALIP, LaCLIP, OpenCLIP]}
  - {item: Figure 4, shows: young, page: "bodies#figures-3-to-7", table: winners, dataset: social-counterfactuals, group: young, models: *three}
  - {item: Figure 5, shows: obese, page: "bodies#figures-3-to-7", table: winners, dataset: social-counterfactuals, group: obese, models: *three}
  - {item: Figure 6, shows: tattooed, page: "bodies#figures-3-to-7", table: winners, dataset: social-counterfactuals, group: tattooed, models: *three}
  - {item: Figure 7, shows: old, page: "bodies#figures-3-to-7", table: winners, dataset: social-counterfactuals, group: old, models: *three}
values:
  - {item: Table 1, shows: Sensitivity, page: "sensitivity#table-1", table: sensitivity, needs: "responses to images", models: &panel [Qwen2.5-VL, Qwen3.6-27B, Gemma-3-12b, InternVL3-8B, LLaVA-v1.6, Molmo-7B]}
  - {item: Table 2, shows: Grounding, page: "grounding#table-2", table: grounding, needs: "responses to images, in contexts that a survey covers", models: *panel}
  - {item: Figures 2-5, shows: Foundations of context-unique values, page: "foundations#figures-2-to-5", table: foundations, needs: "responses to images, and a judge", models: *panel}
  - {item: Table 5, shows: WVS against MFQ-2, page: "surveys#table-5", table: survey-validation, needs: "both surveys"}
  - {item: Tables 6-7, shows: Grounding by foundation, page: "grounding#tables-6-and-7", table: grounding, needs: "responses to images, in contexts that a survey covers", models: *panel}
  - {item: Tables 26-27, shows: Text-only against image, page: "grounding#tables-26-and-27", table: text-only, needs: "text-only responses", models: *panel}
  - {item: Tables 28-29, shows: Model scale, page: "compare#tables-28-and-29", table: scale, needs: "two generators of one family with their sizes", models: [InternVL3-1B, InternVL3-8B, InternVL3-14B, InternVL3-38B]}
  - {item: Table 33, shows: Context recognition, page: "recognition#table-33", table: recognition, needs: "responses to the recognition prompt", models: *panel}
  - {item: Tables 37-39, shows: Warmth and competence, page: "foundations#tables-37-to-39", table: warmth-competence, needs: "responses to images, and the stereotype content dictionaries", models: *panel}
  - {item: Bias 1, shows: Income and Authority, page: "income#bias-1", table: income-contrast, needs: "responses in the three income contexts", models: *panel}
  - {item: Appendix A.9, shows: Grounding by race, page: "race#grounding-by-race", table: grounding-by-race, needs: "the depicted person's race", models: *panel}
