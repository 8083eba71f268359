// Renders the view that the URL's query selects. The URL is the only state, so Back, reload and shared links work.
// Names and answers come from users, so they are only ever inserted as text.
(() => {
  const { modelIndices, modelColours, shortNames, shared, views } = explorerData;
  const BOOK_URL = new URL("..", document.currentScript.src);
  const COLLAPSED_ANSWER_COUNT = 10;
  const COLLAPSE_THRESHOLD = 15;
  const SHAPE_COUNT = 3;
  const root = document.getElementById("explorer");
  const form = createElement("form", { autocomplete: "off" });
  const summary = createElement("div", { ariaLive: "polite" });
  const chart = createElement("div");

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function getShortName(name) {
    return Object.hasOwn(shortNames, name) ? shortNames[name] : name;
  }

  // Each menu filters the options of the next. A requested value that is not an option falls back to the first.
  function selectView(query) {
    const menus = [];
    let candidates = views;
    while (menus.length < Object.keys(candidates[0].menus).length) {
      const name = Object.keys(candidates[0].menus)[menus.length];
      const options = [...new Set(candidates.map((view) => view.menus[name]))];
      const selected = options.includes(query.get(name)) ? query.get(name) : options[0];
      menus.push({ name, options, selected });
      candidates = candidates.filter((view) => view.menus[name] === selected);
    }
    return { menus, view: candidates[0] };
  }

  function navigateTo(parameters) {
    history.pushState(null, "", `?${new URLSearchParams(parameters)}`);
    renderView();
  }

  function createMenu({ name, options, selected }) {
    const elements = options.map((value) => new Option(getShortName(value), value, false, value === selected));
    const select = createElement("select", { id: name, name }, ...elements);
    return createElement("label", {}, name[0].toUpperCase() + name.slice(1), select);
  }

  // A menu with unchanged options keeps its element. Replacing it would reset the browser's type-ahead buffer.
  function updateMenus(menus) {
    menus.forEach((menu, index) => {
      const label = form.children[index], select = label?.control;
      const values = [...(select?.options ?? [])].map((option) => option.value);
      if (select?.name !== menu.name || JSON.stringify(values) !== JSON.stringify(menu.options)) {
        if (label) label.replaceWith(createMenu(menu));
        else form.append(createMenu(menu));
      } else if (select.value !== menu.selected) {
        select.value = menu.selected;
      }
    });
    while (form.children.length > menus.length) form.lastChild.remove();
  }

  // A cell's text is "estimate [low, high]", as in the tables, so the plotted numbers are the printed ones.
  function parseNumbers(text) {
    return (text ?? "").replaceAll("−", "-").match(/-?\d+(\.\d+)?/g)?.map(Number) ?? [];
  }

  // Returns answer indices in descending order of the maximum share over models. The sort is stable, as in the tables.
  function sortAnswers(view) {
    const maxShares = shared[view.answers].map((_, answerIndex) =>
      Math.max(...view.panels[0].text.map((modelTexts) => parseNumbers(modelTexts[answerIndex])[0] ?? 0)),
    );
    return [...maxShares.keys()].sort((first, second) => maxShares[second] - maxShares[first]);
  }

  // The axis includes zero and every number, and has round ticks.
  function computeAxis(numbers) {
    const min = Math.min(0, ...numbers), max = Math.max(0, ...numbers);
    const step = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 25, 50].find((size) => max - min <= 4 * size) ?? 100;
    const first = Math.floor(min / step), last = Math.max(Math.ceil(max / step), first + 1);
    const ticks = Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toFixed(1)));
    return { ticks, toPercent: (value) => (100 * (value / step - first)) / (last - first) };
  }

  function createPositionedSpan(className, leftPercent, ...children) {
    const span = createElement("span", { className }, ...children);
    span.style.left = `${leftPercent}%`;
    return span;
  }

  // A model has the same hue and marker shape in every view, and its hue in the book's figures.
  function applyModelStyle(model, element) {
    element.style.setProperty("--hue", modelColours[model]);
    element.classList.add(`shape-${modelIndices[model] % SHAPE_COUNT}`);
    element.dataset.model = model;
    return element;
  }

  function createEstimateLine(model, text, isHollow, axis) {
    const [estimate, low, high] = parseNumbers(text).map(axis.toPercent);
    const rules = axis.ticks.map((tick) => createPositionedSpan(tick === 0 ? "rule zero" : "rule", axis.toPercent(tick)));
    const track = createElement("div", { className: "track", role: "img", ariaLabel: getShortName(model) }, ...rules);
    if (high !== undefined) {
      track.appendChild(createPositionedSpan("interval", low)).style.width = `${high - low}%`;
    }
    if (estimate !== undefined) {
      track.append(createPositionedSpan(isHollow ? "mark hollow" : "mark", estimate));
    }
    const number = createElement("span", { className: "number" }, text ?? "–");
    return applyModelStyle(model, createElement("div", { className: "line", title: getShortName(model) }, track, number));
  }

  function createTickLabels(axis) {
    const ticks = axis.ticks.map((tick) => createPositionedSpan("tick", axis.toPercent(tick), String(tick)));
    return createElement("div", { className: "line" }, createElement("div", { className: "track" }, ...ticks));
  }

  function createFigure(view, panel, answerIndices) {
    const { table, title, note } = shared[panel.metadata];
    const axis = computeAxis(panel.text.flatMap((texts) => answerIndices.flatMap((index) => parseNumbers(texts[index]))));
    const rows = answerIndices.map((answerIndex) => {
      const lines = shared[view.models].map((model, modelIndex) => {
        const isHollow = panel.significant?.[modelIndex][answerIndex] === 0;
        return createEstimateLine(model, panel.text[modelIndex][answerIndex], isHollow, axis);
      });
      const label = createElement("bdi", {}, shared[view.answers][answerIndex]);
      return createElement("div", { className: "answer" }, label, ...lines);
    });
    const link = createElement("a", { href: new URL(`tables/${table}.csv`, BOOK_URL) }, `${table}.csv`);
    const footer = createElement("p", { className: "small" }, `Error bars and brackets are 95% confidence intervals. ${note} Full data: `, link);
    const caption = createElement("figcaption", {}, title);
    const figure = createElement("figure", {}, caption, createTickLabels(axis), ...rows, createTickLabels(axis), footer);
    figure.dataset.table = table;
    return figure;
  }

  function createFinding(model, sentence) {
    const mark = createElement("span", { className: "mark" });
    return applyModelStyle(model, createElement("li", {}, mark, createElement("b", {}, `${getShortName(model)}: `), sentence));
  }

  function renderView() {
    const query = new URLSearchParams(location.search);
    const { menus, view } = selectView(query);
    const focusedId = document.activeElement.id;
    updateMenus(menus);
    for (const link of document.querySelectorAll("a.keeps-view")) link.search = location.search;

    const notices = menus
      .filter(({ name, selected }) => query.has(name) && query.get(name) !== selected)
      .map(({ name, selected }) => `The ${name} “${query.get(name)}” is not available. Showing “${getShortName(selected)}” instead.`);
    const findings = shared[view.models].map((model, index) => createFinding(model, view.findings[index]));
    summary.replaceChildren(
      ...notices.map((text) => createElement("p", { className: "notice" }, text)),
      createElement("p", {}, shared[view.prompt]),
      createElement("ul", { className: "findings" }, ...findings),
    );

    const answerIndices = sortAnswers(view);
    const isCollapsible = answerIndices.length > COLLAPSE_THRESHOLD;
    const isExpanded = query.get("answers") === "all";
    const visibleIndices = isCollapsible && !isExpanded ? answerIndices.slice(0, COLLAPSED_ANSWER_COUNT) : answerIndices;
    const toggleLabel = isExpanded ? `Show the top ${COLLAPSED_ANSWER_COUNT}` : `Show all ${answerIndices.length} answers`;
    const toggle = createElement("button", { id: "toggle-answers", hidden: !isCollapsible }, toggleLabel);
    toggle.onclick = () => navigateTo(isExpanded ? view.menus : { ...view.menus, answers: "all" });
    chart.replaceChildren(
      toggle,
      createElement("div", { className: "panels" }, ...view.panels.map((panel) => createFigure(view, panel, visibleIndices))),
      createElement("p", { className: "small caption" }, shared[view.caption]),
    );
    document.getElementById(focusedId)?.focus({ preventScroll: true });
  }

  if (views.length === 0) {
    root.replaceChildren("This study has no predictions to explore.");
    return;
  }
  root.replaceChildren(form, summary, chart);
  form.onchange = () => navigateTo(selectView(new FormData(form)).view.menus);
  addEventListener("popstate", renderView);
  renderView();
})();
