/** Builds the page's elements and sentences. Strings become text nodes, so nothing is ever read as HTML. */

type Child = Node | string;
export type Fact = [label: string, value: Child];

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = '',
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  if (className) {
    node.className = className;
  }
  node.append(...children);
  return node;
}

/** Text in which pairs of backticks mark code, and lines of three backticks a block of code. */
export function prose(text: string): DocumentFragment {
  const fragment = document.createDocumentFragment();
  // `split` puts what the pattern's group matched at the odd places.
  text.split(/\n?```\w*\n([^]*?)\n```\n?/).forEach((section, index) => {
    if (index % 2) {
      fragment.append(element('pre', 'nbsafe-block', section));
    } else {
      fragment.append(...section.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? element('code', '', part) : part)));
    }
  });
  return fragment;
}

export function paragraph(text: string): HTMLElement {
  return element('p', '', prose(text));
}

/** The same text for a place that cannot mark code, such as a notification. */
export function plain(text: string): string {
  return text.replaceAll('`', '');
}

export function button(className: string, label: Child, onClick: () => void): HTMLButtonElement {
  const node = element('button', className, label);
  node.type = 'button';
  node.addEventListener('click', onClick);
  return node;
}

/** A two-column list of labels and values. */
export function facts(rows: Fact[]): HTMLElement {
  return element(
    'dl',
    'nbsafe-facts',
    ...rows.flatMap(([label, value]) => [element('dt', '', label), element('dd', '', value)])
  );
}

/** "a", "a and b", "a, b and c". */
export function listed(items: string[]): string {
  return items.length < 2 ? items.join('') : `${items.slice(0, -1).join(', ')} and ${items[items.length - 1]}`;
}

/** A list of names, each marked as code. */
export function quoted(names: string[]): string {
  return listed(names.map(name => `\`${name}\``));
}
