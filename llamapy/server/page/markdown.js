// Shows code blocks, headings, lists and emphasis. Everything is built from text nodes, so no markup can run.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+(.*)$/;
const HEADING = /^#{1,6}\s+(.*)$/;
// Code, strong and emphasis. Their lengths are bounded, so that a line of stray marks takes no long search.
const SPAN = /`([^`]{1,999})`|\*\*(\S(?:.{0,999}?\S)??)\*\*(?!\*)|(?<![\w*])([*_])([^\s*_](?:[^*_]{0,999}[^\s*_])?)\3(?![\w*])/g;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function spansOf(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, 1: code, 2: strong, 4: emphasis, index } of text.matchAll(SPAN)) {
    const span = code ? element("code", {}, code) : element(strong ? "strong" : "em", {}, ...spansOf(strong ?? emphasis));
    nodes.push(text.slice(end, index), span);
    end = index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

async function copy(code, button) {
  // There is no clipboard for a page that came over plain HTTP from another machine.
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(code.textContent);
  } else {
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  button.textContent = "Copied";
}

function codeBlock(lines, indent) {
  const text = lines.map((line) => line.slice(Math.min(indent, line.search(/\S|$/)))).join("\n");
  const code = element("code", {}, text);
  const button = element("button", { type: "button", onclick: () => copy(code, button) }, "Copy");
  return element("div", { className: "code" }, button, element("pre", { tabIndex: 0 }, code));
}

function addItem(blocks, lists, [, space, number, text]) {
  const tag = number ? "OL" : "UL";
  const isOver = (open) => open.indent > space.length || (open.indent === space.length && open.list.tagName !== tag);
  while (lists.length && isOver(lists.at(-1))) lists.pop();
  if (lists.at(-1)?.indent !== space.length) {
    const list = element(tag, number ? { start: Number(number) } : {});
    if (lists.length) lists.at(-1).list.lastChild.append(list);
    else blocks.push(list);
    lists.push({ list, indent: space.length });
  }
  lists.at(-1).list.append(element("li", {}, ...spansOf(text)));
}

export function blocksOf(text) {
  const [blocks, lines] = [[], text.split(/\r?\n/)];
  let lists = []; // those that are open, the outermost first
  let paragraph = null;
  for (let at = 0; at < lines.length; at++) {
    const line = lines[at];
    const [fence, item, heading] = [FENCE, ITEM, HEADING].map((pattern) => line.match(pattern));
    const earlier = paragraph;
    paragraph = null;
    if (fence) {
      const start = ++at;
      while (at < lines.length && !(lines[at].trim().startsWith(fence[1]) && /^\s*[`~]+\s*$/.test(lines[at]))) at++;
      blocks.push(codeBlock(lines.slice(start, at), line.search(/\S/)));
    } else if (item) {
      addItem(blocks, lists, item);
    } else if (heading) {
      blocks.push(element("h2", {}, ...spansOf(heading[1])));
    } else if (line.trim()) {
      paragraph = earlier ?? blocks[blocks.push(element("p")) - 1];
      paragraph.append(earlier ? "\n" : "", ...spansOf(line));
    }
    if (line.trim() && !item) lists = [];
  }
  return blocks;
}
