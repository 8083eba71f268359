// Opens a page at its search hit or at its anchor, and expands the folds around it.
(() => {
  const BLOCK_SELECTOR = "h1, h2, h3, h4, p, li, dt, dd, th, td, summary, pre";
  const normalizeText = (text) => text.toLowerCase().replace(/[\s-]+/g, " ").trim();
  const query = normalizeText(new URLSearchParams(location.search).get("highlight") ?? "");

  function revealElement(element, block) {
    for (let fold = element.closest("details"); fold; fold = fold.parentElement.closest("details")) {
      fold.open = true;
    }
    element.scrollIntoView({ block, inline: "nearest", behavior: "instant" });
  }

  function revealAnchor() {
    const target = document.querySelector(":target");
    if (target?.closest("details")) revealElement(target, "start");
  }

  // Returns the first innermost block with the whole query or, failing that, with the most of its words.
  // Sphinx matches stems, so a word also counts without its last three letters.
  function findSearchHit() {
    const words = query.split(" ");
    const stems = words.map((word) => word.slice(0, Math.max(4, word.length - 3)));
    let bestBlock = null, bestScore = 0;
    for (const block of document.querySelectorAll(`article :is(${BLOCK_SELECTOR})`)) {
      const text = normalizeText(block.textContent);
      const score = [query, ...words, ...stems].filter((term) => text.includes(term)).length;
      if (score > bestScore || (score === bestScore && bestBlock?.contains(block))) {
        [bestBlock, bestScore] = [block, score];
      }
    }
    return bestBlock;
  }

  // Sphinx's own highlighting does not run under this theme, so a result's URL carries the query.
  function addQueryToResult(event) {
    const link = event.target.closest?.("ul.search a");
    if (!link) return;
    const url = new URL(link.href);
    url.searchParams.set("highlight", new URLSearchParams(location.search).get("q") ?? "");
    link.href = url;
  }

  for (const type of ["click", "auxclick", "contextmenu"]) addEventListener(type, addQueryToResult);
  addEventListener("hashchange", revealAnchor);
  addEventListener("load", () => {
    const hit = query && !location.hash && findSearchHit();
    if (!hit) return revealAnchor();
    const element = hit.matches("td.key") ? hit.parentElement : hit; // a phone hides this cell
    element.classList.add("search-hit");
    revealElement(element, "center");
  });
})();
