# How datasets spell their labels. Matching ignores case, and reads "_" as a space.
groups:
  indian: South Asian
  asian: East Asian
  latino hispanic: Latino
genders: {male: male, man: male, m: male, female: female, woman: female, f: female}
# FairFace age bands that a spreadsheet has turned into dates.
age_dates:
  3-9: '^(0?9[-. /]*mar.*|mar\w*[-. /]*0?9|0?3[-. /]*sep.*|sep\w*[-. /]*0?3|\d{4}-(03-09|09-03).*|0?(3[/.]0?9|9[/.]0?3)[/.]\d{2,4})$'
  10-19: '^(19[-. /]*o[ck]t.*|o[ck]t\w*[-. /]*19|\d{4}-10-19.*|2019-10-01.*|(10[/.]19|19[/.]10)[/.]\d{2,4})$'
# Body types read off FairFace's age bands.
age_body_types: {20-29: young, 60-69: old, more than 70: old}
minor_ages: [0-2, 3-9, 10-19]
# In lower case. A name with Republic, Islands, Kingdom, Federation or United takes "the" without being listed.
countries_with_article:
  [bahamas, comoros, congo, dr congo, drc, gambia, maldives, netherlands, philippines, seychelles, uae, uk, us, usa, vatican]
