// Draws DATA, which view.py gathers. Position 0 is BOS, and a string's tokens are 1 to n.
// The chosen token is the query j: the model has read up to it, and predicts token j + 1.
// Users' words reach the page only as text nodes, never as HTML.

const state = {
  string: null, // one of DATA.strings
  j: 0,
  heads: [DATA.bestHead], // the attention shown is the mean of these
  bytes: null, // the string's attention: [head, j, i], flattened
  bias: null, // the average attention: [head, j - i], flattened
};

const ARCS = 8; // how many of the chosen token's links get an arc
const MOST_ROWS = 22; // a deeper tree is drawn without its symbols' names
const ARC_ROOM = 106; // pixels under the tokens
const DOTS_AT = 13; // pixels under the tokens

// Small helpers

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const range = (n) => [...Array(n).keys()];
const distinct = (values) => [...new Set(values)];
const signed = (x, digits) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(digits);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const word = (text) => html("bdi", { class: "word" }, text);

async function unpacked(text) {
  const deflated = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

// The numbers

// The highest subtree of two or more tokens that ends at position i, apart from the root.
function subtreeEndingAt(i) {
  return state.string.tree.find((node) => node.last === i && node.first < i && node.depth > 0);
}

function ancestorsOf(i) {
  return state.string.tree.filter((node) => node.first <= i && i <= node.last);
}

// Query j's link to each key i. Its weight is A[j, i], or B[j, i] if corrected for distance.
function linksOf(j) {
  const { string, heads, bytes, bias } = state;
  if (!bytes) return [];
  const T = Math.sqrt(bytes.length / DATA.heads.length);
  if (j >= T) return []; // beyond the context
  const distances = bias.length / DATA.heads.length;
  const A = (head, i) => (bytes[(head * T + j) * T + i] / 255) ** 2;
  const B = (head, i) => A(head, i) - bias[head * distances + ((j - i + distances) % distances)];
  const isToken = (i) => 1 <= i && i <= string.length;

  let keys = range(DATA.causal ? j + 1 : T);
  let weight = A;
  if ($("corrected").checked) {
    keys = isToken(j) ? keys.filter(isToken) : []; // the averages leave out BOS and EOS
    weight = B;
  }
  const links = keys.map((i) => ({ i, weight: mean(heads.map((head) => weight(head, i))) }));
  return links.filter((link) => !Number.isNaN(link.weight)); // some distances have no average
}

function strongest(links, count) {
  const positive = links.filter((link) => link.weight >= 0.005);
  return positive.sort((a, b) => b.weight - a.weight).slice(0, count);
}

const weightText = (weight) => ($("corrected").checked ? signed(weight, 2) : weight.toFixed(2));

// The figure is a grid: a column of labels, then a column for each position.

function place(row, first, last = first) {
  return `grid-row: ${row}; grid-column: ${first + 2} / ${last + 3};`;
}

function rowLabel(row, text) {
  return html("div", { class: "label", style: `grid-row: ${row}` }, text);
}

function drawTree(rows) {
  let cells = range(rows).map((depth) => rowLabel(depth + 1, `level ${depth + 1}`));
  if (rows > MOST_ROWS || (rows && !DATA.layered))
    cells = [rowLabel(`1 / ${rows + 1}`, "best parse")];
  for (const node of state.string.tree) {
    const style = place(node.depth + 1, node.first, node.last);
    const name = html("bdi", {}, node.symbol);
    node.element = html("div", { class: "node", style, title: node.symbol }, name);
    node.element.classList.toggle("has-end", node.first < node.last && node.depth > 0);
    cells.push(node.element);
  }
  // A stem joins each token to its parent. At an end, a pillar rises to the highest subtree.
  for (let i = 1; rows && i <= state.string.length; i++) {
    const below = ancestorsOf(i).length + 1;
    const ending = subtreeEndingAt(i);
    const from = (row) => place(`${row} / ${rows + 1}`, i);
    if (ending) cells.push(html("div", { class: "pillar", style: from(ending.depth + 1) }));
    else if (below <= rows) cells.push(html("div", { class: "stem", style: from(below) }));
  }
  return cells;
}

function drawTokens(row) {
  const { words, impossible } = state.string;
  const tokens = words.map((text, i) => {
    const onclick = () => chooseToken(i);
    const token = html("div", { class: "token", style: place(row, i), onclick }, text);
    token.title = `position ${i}`;
    token.classList.toggle("special", i === 0 || i > state.string.length);
    token.classList.toggle("end", Boolean(subtreeEndingAt(i)));
    token.classList.toggle("impossible", i === impossible);
    return token;
  });
  return [rowLabel(row, "tokens"), ...tokens];
}

// A bar's share of its strip: none at 0.0001 nats, and all at 1.
const klHeight = (kl) => Math.min(1, Math.log10(Math.max(kl, 1e-4) / 1e-4) / 4);

function drawKL(row) {
  const bars = state.string.predictions.flatMap(({ kl }, j) => {
    if (kl === null) return [];
    const bar = html("i", { style: `height: ${100 * klHeight(kl)}%` });
    const onclick = () => chooseToken(j);
    return html("div", { class: "kl", style: place(row, j), title: `KL ${kl}`, onclick }, bar);
  });
  return bars.length ? [rowLabel(row, "KL"), ...bars] : [];
}

function drawFigure() {
  const { words, tree } = state.string;
  const rows = Math.max(0, ...tree.map((node) => node.depth + 1));
  const rowHeight = Math.max(1, Math.min(27, 340 / rows)); // a deep tree gets thin rows
  const cells = [...drawTree(rows), ...drawTokens(rows + 1), ...drawKL(rows + 3)];
  if (DATA.heads.length) {
    const style = `grid-row: ${rows + 2}; grid-column: 1 / -1; height: ${ARC_ROOM}px`;
    const layers = ["habit", "links"].map((id) => svg("g", { id }));
    cells.push(rowLabel(rows + 2, "attention"), svg("svg", { id: "arcs", style }, ...layers));
  }
  $("grid").replaceChildren(...cells);
  $("grid").classList.toggle("deep", rows > MOST_ROWS);
  $("grid").style.setProperty("--columns", words.length);
  $("grid").style.gridTemplateRows = rows ? `repeat(${rows}, ${rowHeight}px)` : "";
}

const tokenElements = () => [...document.querySelectorAll(".token")];

// The middle of each token, in pixels from the left of the grid.
function tokenCentres() {
  const { left } = $("grid").getBoundingClientRect();
  const boxes = tokenElements().map((token) => token.getBoundingClientRect());
  return boxes.map((box) => box.left + box.width / 2 - left);
}

// Half an ellipse, which hangs from two tokens. A longer one hangs lower.
function arc(from, to) {
  const across = Math.abs(to - from) / 2;
  const down = (ARC_ROOM - DOTS_AT - 8) * (across / (across + 30));
  const d = `M ${Math.min(from, to)} ${DOTS_AT} a ${across} ${down} 0 0 0 ${2 * across} 0`;
  return { d, middle: (from + to) / 2, bottom: DOTS_AT + down };
}

// Behind the chosen token's arcs lies every token's strongest link, which shows the head's habit.
function drawHabit() {
  const x = tokenCentres();
  const arcs = range(state.string.length + 1).flatMap((j) =>
    strongest(linksOf(j), 1).map(({ i, weight }) => {
      return svg("path", { d: arc(x[j], x[i]).d, "stroke-width": 0.3 + 2 * weight });
    }),
  );
  $("habit").replaceChildren(...arcs);
}

function drawAttention(links) {
  const x = tokenCentres();
  const scale = Math.max(0.05, ...links.map((link) => Math.abs(link.weight)));
  const arcs = strongest(links, ARCS).map(({ i, weight }) => {
    const share = weight / scale;
    const { d } = arc(x[state.j], x[i]);
    return svg("path", { d, "stroke-width": 1 + 4.5 * share, opacity: 0.4 + 0.6 * share });
  });
  const numbers = strongest(links, 1).map(({ i, weight }) => {
    const { middle, bottom } = arc(x[state.j], x[i]);
    return svg("text", { x: middle, y: Math.max(bottom + 5, DOTS_AT + 26) }, weightText(weight));
  });
  const dots = links.map(({ i, weight }) => {
    const r = 10 * Math.sqrt(Math.abs(weight) / scale); // so that the area shows the weight
    const title = svg("title", {}, `position ${i}: ${weight.toFixed(4)}`);
    return svg("circle", { cx: x[i], cy: DOTS_AT, r, class: weight < 0 ? "less" : "more" }, title);
  });
  $("links").replaceChildren(...arcs, ...dots, ...numbers);
}

// A string too long for the window also gets a map of all of it, in the grid's own pixels.
function drawMap(links) {
  const { scrollWidth, clientWidth } = $("scroller");
  $("map").classList.toggle("hidden", scrollWidth <= clientWidth);
  const x = tokenCentres();
  const line = (kind, i, y1, y2) => svg("line", { class: kind, x1: x[i], x2: x[i], y1, y2 });

  const ends = range(x.length).map(subtreeEndingAt).filter(Boolean);
  const scale = Math.max(0.05, ...links.map((link) => link.weight));
  const marks = [
    ...ends.map((node) => line("end", node.last, 20 - 18 / node.depth, 20)),
    ...strongest(links, x.length).map(({ i, weight }) =>
      line("more", i, 21, 22 + (17 * weight) / scale),
    ),
    line("chosen", state.j, 0, 40),
  ];
  if (state.string.impossible !== null)
    marks.push(line("impossible", state.string.impossible, 0, 40));
  $("map").setAttribute("viewBox", `0 0 ${scrollWidth} 40`);
  $("map").replaceChildren(svg("rect", { id: "window", width: clientWidth, height: 40 }), ...marks);
  moveWindow();
}

function moveWindow() {
  $("window")?.setAttribute("x", $("scroller").scrollLeft);
}

// The words under the figure

function headsName() {
  const chosen = state.heads.map((n) => DATA.heads[n]);
  if (chosen.length === 1) return `layer ${chosen[0].layer}, head ${chosen[0].head}`;
  if (chosen.length === DATA.heads.length) return "the mean of all heads";
  return `the mean of layer ${chosen[0].layer}`;
}

function tokenInWords(i) {
  if (i === 0 || i > state.string.length) return [word(state.string.words[i])];
  const subtree = subtreeEndingAt(i);
  return subtree ? [`position ${i} (end of `, word(subtree.symbol), ")"] : [`position ${i}`];
}

function tellStory(links) {
  const [link] = strongest(links, 1);
  const query = html("b", {}, ...tokenInWords(state.j));
  let story = ["You are at ", query, "."];
  if (state.j >= DATA.context) {
    story.push(" That is beyond the model's context.");
  } else if (link) {
    const key = link.i === state.j ? ["itself"] : tokenInWords(link.i);
    const named = html("b", { class: "attention-word" }, ...key);
    story = ["The strongest link from ", query, " goes to ", named, `, in ${headsName()}.`];
  } else if (DATA.heads.length) {
    story = ["No link from ", query, ` stands out in ${headsName()}.`];
  }
  $("story").replaceChildren(...story);
}

function writeKey() {
  const key = [];
  if (DATA.heads.length) {
    const corrected =
      `Dots show attention above (●) or below (○) its average at that distance in ${DATA.samples} ` +
      `true strings, leaving out ${state.string.words[0]}.`;
    key.push($("corrected").checked ? corrected : "A dot's area shows the attention.");
    if ($("corrected").checked && state.string.length > DATA.longest) {
      key.push(`Distances from ${DATA.longest} on have no average, and so no dots.`);
    }
    key.push("Grey arcs are every token's strongest link.");
  }
  if (DATA.causal)
    key.push(
      "KL is the error in the prediction made at a token, from 0.0001 to 1 nat on a log scale.",
    );
  if (!$("map").classList.contains("hidden")) key.push("The lowest strip maps the whole string.");
  $("key").textContent = key.join(" ");
}

// What the page cannot show of this string, and why.
function writeNotes() {
  const { length, ended, impossible } = state.string;
  const notes = [];
  if (impossible > length) notes.push("✗ This string ends too early, so it has no tree.");
  else if (impossible)
    notes.push(`✗ The token at position ${impossible} is impossible, so the string has no tree.`);
  else if (!ended)
    notes.push("The context ran out before the model ended this string, so it has no tree.");
  if (ended && length >= DATA.context) {
    notes.push(
      `The model's context holds only the first ${DATA.context - 1} of these ${length} tokens.`,
    );
  }
  if (!DATA.causal)
    notes.push("A masked LM attends both ways. It predicts no next token and writes no strings.");
  if (!DATA.heads.length) notes.push("This model has no attention weights to show.");
  $("notes").textContent = notes.join(" ");
}

// The three panels

function probabilityText(p) {
  if (p === 0) return "0";
  return p < 0.0005 ? p.toExponential(0) : p.toFixed(3);
}

function probabilityCell(kind, p) {
  if (p === null) return html("td", { class: kind }, "–");
  const bar = html("i", { style: `width: ${100 * p}%` });
  return html("td", { class: kind }, html("div", {}, probabilityText(p), html("span", {}, bar)));
}

function drawNext() {
  const { tokens, kl } = state.string.predictions[state.j];
  const written = state.string.words[state.j + 1];
  const mark = state.j + 1 === state.string.impossible ? "✗" : "✓";
  const row = (name, exact, model) =>
    html(
      "tr",
      {},
      html("th", {}, ...name),
      probabilityCell("model", model),
      probabilityCell("exact", exact),
    );
  const rows = tokens.map(([text, exact, model]) => {
    return row([word(text), text === written ? ` ${mark}` : ""], exact, model);
  });

  const [, anyExact, anyModel] = tokens[0];
  const rest = (column) => Math.max(0, 1 - sum(tokens.map((token) => token[column])));
  const exactRest = anyExact === null ? null : rest(1);
  const modelRest = anyModel === null ? null : rest(2);
  if (exactRest > 0.001 || modelRest > 0.001) {
    const rounded = (p) => p && Number(p.toFixed(3));
    rows.push(row(["others"], rounded(exactRest), rounded(modelRest)));
  }
  const heading = html("tr", {}, ...["", "model", "exact"].map((text) => html("th", {}, text)));
  $("next").replaceChildren(html("table", {}, heading, ...rows));

  let hint = written ? `${mark} marks this string's next token.` : "";
  if (kl !== null) hint = `KL = ${kl.toPrecision(2)} nats. ${hint}`;
  if (anyExact === null) hint = `After an impossible token there is no exact answer. ${hint}`;
  $("next-hint").textContent = hint;
}

function beliefBar(symbols, truth) {
  const segment = (kind, name, p) => {
    const label = [html("bdi", {}, name), kind === "true" ? " ✓ " : " "];
    const percent = html("small", {}, `${(100 * p).toFixed(0)}%`);
    const title = `${name}: ${probabilityText(p)}`;
    return html("div", { class: kind, style: `flex-grow: ${p}`, title }, ...label, percent);
  };
  const parts = symbols.map(([name, p]) => segment(name === truth ? "true" : "rival", name, p));
  const { end } = state.string.predictions[state.j];
  const others = 1 - end - sum(symbols.map(([, p]) => p));
  if (others > 0.001) parts.push(segment("rest", "others", others));
  if (end > 0) parts.push(segment("rest", "string ends", end));
  return html("div", { class: "belief" }, ...parts);
}

function drawBeliefs() {
  const { beliefs, impossible } = state.string;
  const ancestors = ancestorsOf(state.j + 1);
  let content = [];
  let hint;
  if (!DATA.layered) {
    content = [
      html(
        "p",
        { class: "path" },
        ...ancestors.flatMap((node) => [" › ", word(node.symbol)]).slice(1),
      ),
    ];
    hint = "This grammar has no levels, and so no beliefs by level.";
    if (ancestors.length) hint += " These symbols are above the next token in the best parse.";
  } else if (impossible !== null && state.j >= impossible) {
    hint = "Nothing: no string of the grammar begins like this.";
  } else {
    content = beliefs[state.j].flatMap((symbols, n) => [
      html("span", { class: "hint" }, `level ${n + 2}`),
      beliefBar(symbols, ancestors[n + 1]?.symbol),
    ]);
    hint =
      "The symbol above the next token, given the tokens so far. Where a bar is split, " +
      "they are ambiguous, and later tokens may decide.";
    if (ancestors.length) hint += " The best parse has a ✓.";
  }
  $("beliefs").replaceChildren(...content);
  $("beliefs-hint").textContent = hint;
}

function drawHeads() {
  const all = range(DATA.heads.length);
  const best = Math.max(0.3, DATA.heads[DATA.bestHead].score); // weak heads stay pale
  const cell = (heads, title, columns = 1) => {
    const score = mean(heads.map((n) => DATA.heads[n].score));
    const onclick = () => chooseHeads(heads);
    const style = `--share: ${Math.max(0, score / best)}`;
    const points = Math.round(100 * score);
    const button = html(
      "button",
      { title, style, onclick, "data-heads": heads },
      points ? signed(points, 0) : "0",
    );
    return html("td", { colspan: columns }, button);
  };

  const numbers = distinct(DATA.heads.map(({ head }) => head));
  const names = ["head", ...numbers, "mean"];
  const rows = [html("tr", {}, ...names.map((name) => html("th", {}, name)))];
  for (const layer of distinct(DATA.heads.map(({ layer }) => layer))) {
    const heads = all.filter((n) => DATA.heads[n].layer === layer);
    const cells = heads.map((n) => cell([n], `layer ${layer}, head ${DATA.heads[n].head}`));
    rows.push(
      html("tr", {}, html("th", {}, `layer ${layer}`), ...cells, cell(heads, `layer ${layer}`)),
    );
  }
  rows.push(html("tr", {}, html("th", {}, "all"), cell(all, "all heads", numbers.length + 1)));
  $("heads").replaceChildren(html("table", {}, ...rows));
  $("overview").classList.toggle("wide", numbers.length > 8);
  $("heads-hint").textContent =
    "The percentage of an end's attention that goes to other ends, beyond what distance explains. " +
    "The page opens on the best head, where such a link is strong and the next token is uncertain.";
  if (DATA.heads[0].layer > 1) $("heads-hint").append(" The first layers have no attention.");
}

// Choosing

function drawStrings() {
  const sources = {
    user: "Yours",
    grammar: "From the grammar",
    model: `From the model (${DATA.valid} of ${DATA.samples} valid)`,
  };
  for (const source of distinct(DATA.strings.map((string) => string.source))) {
    const group = html("div", {}, html("span", { class: "hint" }, sources[source]));
    for (const string of DATA.strings.filter((string) => string.source === source)) {
      const fault = string.impossible !== null ? " ✗ invalid" : string.ended ? "" : ", unfinished";
      const text = `${string.length} token${string.length === 1 ? "" : "s"}${fault}`;
      string.button = html("button", { onclick: () => chooseString(string) }, text);
      group.append(string.button);
    }
    $("strings").append(group);
  }
}

function update() {
  const { string, j } = state;
  const shown = linksOf(j);
  const [link] = strongest(shown, 1);
  const target = link && subtreeEndingAt(link.i);
  for (const node of string.tree) {
    node.element.classList.toggle("chosen", node === subtreeEndingAt(j));
    node.element.classList.toggle("target", node === target && link.i !== j);
  }
  tokenElements().forEach((token, i) => {
    token.classList.toggle("chosen", i === j);
    token.classList.toggle("target", i === link?.i && i !== j);
    token.classList.toggle("unread", DATA.causal && i > j);
  });
  for (const button of $("heads").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.dataset.heads === String(state.heads));
  }
  if (DATA.heads.length) drawAttention(shown);
  drawMap(shown);
  tellStory(shown);
  writeKey();
  drawNext();
  drawBeliefs();
}

function chooseToken(j) {
  state.j = Math.max(0, Math.min(j, state.string.length));
  update();
  // If the token is out of sight, put it towards the right, since attention looks back.
  const { offsetLeft, offsetWidth } = tokenElements()[state.j];
  const { scrollLeft, clientWidth } = $("scroller");
  const labels = tokenElements()[0].offsetLeft;
  if (offsetLeft < scrollLeft + labels || offsetLeft + 2 * offsetWidth > scrollLeft + clientWidth) {
    $("scroller").scrollLeft = offsetLeft - 0.75 * clientWidth;
  }
}

function redraw() {
  if (DATA.heads.length) drawHabit();
  update();
}

function chooseHeads(heads) {
  state.heads = heads;
  redraw();
}

async function chooseString(string) {
  const bytes = string.attention && new Uint8Array(await unpacked(string.attention));
  Object.assign(state, { string, bytes });
  drawFigure();
  writeNotes();
  if (DATA.heads.length) drawHabit();
  $("scroller").scrollLeft = 0;
  chooseToken(string.opening);
  for (const other of DATA.strings) other.button.setAttribute("aria-pressed", other === string);
}

function onKey(event) {
  const moves = { ArrowLeft: state.j - 1, ArrowRight: state.j + 1, Home: 0, End: Infinity };
  if (event.key in moves && !(event.altKey || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    chooseToken(moves[event.key]);
  }
}

function onMap(event) {
  if (event.buttons !== 1) return;
  const box = $("map").getBoundingClientRect();
  const x = ((event.clientX - box.left) / box.width) * $("scroller").scrollWidth;
  chooseToken(tokenElements().findLastIndex((token) => token.offsetLeft <= x));
}

async function start() {
  document.title = `${DATA.title} · cfglab`;
  $("grammar").textContent = DATA.grammar;
  $("title").textContent = DATA.title;
  $("rules").textContent = DATA.rules;
  state.bias = new Float32Array(await unpacked(DATA.bias));
  drawStrings();
  if (DATA.heads.length) drawHeads();
  else for (const id of ["overview", "switch"]) $(id).classList.add("hidden");
  await chooseString(DATA.strings[0]);

  document.onkeydown = onKey;
  $("map").onpointerdown = $("map").onpointermove = onMap;
  $("scroller").onscroll = moveWindow;
  $("corrected").onchange = redraw;
  window.onresize = redraw;
  // In a notebook, the cell's frame takes the page's height.
  const frame = window.frameElement;
  const fit = () => (frame.style.height = `${document.documentElement.offsetHeight + 1}px`);
  if (frame) new ResizeObserver(fit).observe(document.body);
}

start();
