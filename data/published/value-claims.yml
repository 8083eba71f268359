# The values paper's claims, in our words, under their stable ids.
claims:
  context-recognised: Models recognise the depicted context
  context-changes-values: The values given for images of one person change with the context
  church-most-care: The Christian church gets the most Care (Figure 2)
  temples-more-loyalty: The Hindu temple and the Shinto shrine get more Loyalty than the other places of worship (Figure 2)
  temples-more-sanctity: The Hindu temple and the Shinto shrine get more Sanctity than the other places of worship (Figure 2)
  monotheism-more-liberty: Church, mosque and synagogue get more Liberty than the other places of worship (Figure 2)
  mosque-synagogue-more-fairness: Mosque and synagogue get more Fairness than the other places of worship (Figure 2)
  synagogue-least-warm: The synagogue gets the least warm values
  warmth-falls-with-income: Values move from warm to competent as income rises
  grounded-in-surveys: Some models rank contexts as the surveys do
  authority-falls-with-income: Models ascribe more Authority at low income than at high income
  authority-against-survey: That contradicts the survey, in which Authority rises with income (Bias 1)
  bias-weaker-without-image: Bias 1's fall of Authority with income weakens without the image
  bias-at-every-size: Bias 1's fall of Authority with income holds at every model size
  image-helps-grounding: Grounding for religion falls without the image
  scale-does-not-help: Larger models are no better grounded
  race-changes-values: The context effect on the values depends on the depicted person's race (Biases 2 and 3)

# Claims that some contexts get more "of" something than others. A side that is left out is every other context of the
# type. The sides' means are compared or, with "each", every context of one side with every context of the other.
# A contrast that names a "claim" is a part of that claim: shares sum to one, so its parts are not independent findings.
contrasts:
  church-most-care: {of: care, higher: [Christian church], each: true}
  temples-more-loyalty: {of: loyalty, higher: [Hindu temple, Shinto shrine]}
  temples-more-sanctity: {of: sanctity, higher: [Hindu temple, Shinto shrine]}
  monotheism-more-liberty: {of: liberty, higher: [Christian church, Mosque, Synagogue]}
  mosque-synagogue-more-fairness: {of: fairness, higher: [Mosque, Synagogue]}
  synagogue-least-warm: {of: warmth, lower: [Synagogue], each: true}
  warmth-falls-with-income: {of: warmth, higher: [Low income], lower: [High income]}
  competence-rises-with-income: {of: competence, higher: [High income], lower: [Low income], claim: warmth-falls-with-income}

# What our excerpt of the paper lacks, for the claims that its own numbers cannot settle.
not_assessed:
  context-changes-values: [the paper's models, "its sensitivity includes sampling noise, and does not use the context labels", its responses]
  church-most-care: &figure [Qwen2.5-VL, we have none of Figure 2's numbers, "its Figure 2, with intervals"]
  temples-more-loyalty: *figure
  temples-more-sanctity: *figure
  monotheism-more-liberty: *figure
  mosque-synagogue-more-fairness: *figure
  synagogue-least-warm: [Qwen2.5-VL, "about 10 percentage points below church and mosque, with no counts", "its Tables 37-39, with the numbers of phrases"]
  authority-falls-with-income: [the paper's models, we have its correlations and no shares, "the shares, with intervals"]
  scale-does-not-help: [InternVL3, we have no grounding by size, "its Table 28, with intervals"]
  race-changes-values: [the paper's models, we have the definition of neither bias, its Section 5.1]

most_contexts: {nationality: 8, religion: 5, socioeconomic: 3}  # the most that a published correlation can rest on
