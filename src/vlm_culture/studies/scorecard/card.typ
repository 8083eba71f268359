// All text arrives as JSON strings, which Typst never reads as markup.
#let card = json(bytes(sys.inputs.card))
#set document(title: card.title)
#set page(paper: "a4", margin: 1.8cm)
#set text(size: 10pt)
#show heading: set block(above: 1.1em, below: 0.6em)

= #card.title

#for line in card.lead { par(line) }

#for part in card.tables {
  heading(level: 2, part.title)
  set text(size: 9pt)
  table(
    columns: (1fr, ..(auto,) * (part.head.len() - 1)),
    stroke: (_, row) => (bottom: if row == 0 { 0.6pt } else { 0.3pt + luma(80%) }),
    inset: (x: 4pt, y: 3.5pt),
    table.header(..part.head.map(strong)),
    ..part.rows.flatten(),
  )
}

#text(size: 9pt, card.note)

#align(center, image(bytes(card.figure), alt: card.alt, height: card.figure_inches * 1in))

#for (title, lines) in card.sections {
  heading(level: 2, title)
  list(..lines)
}

#context [#metadata(counter(page).final().first()) <pages>]
