/** The mark beside a portable cell. Its tooltip asks the kernel each time it opens, so it is never out of date. */

import type { ISessionContext } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import type { IDisposable } from '@lumino/disposable';

import { textOf } from './cells';
import { button, element, type Fact, facts, paragraph } from './dom';
import { portableIcon } from './icons';
import { type CellSummary, summarizeCell } from './kernel';
import { markerOf } from './marker';
import { Tooltip } from './tooltip';

const CELL_CLASS = 'nbsafe-portable';
const MOST_NAMES = 12;
/** The kernel measures the globals for each tooltip, so a pointer that only passes by must not ask. */
const HOVER_MS = 250;
const NO_BREAK_SPACE = '\u00a0';
const NOT_LOADED = 'nbsafe is not loaded in this kernel. Run `%load_ext nbsafe`, and then this cell.';

export class Badge implements IDisposable {
  isDisposed = false;
  private readonly node = button('nbsafe-badge', portableIcon.element({ tag: 'span' }), () => void this.explain());
  private tooltip: Tooltip | null = null;
  private hoverTimer: number | undefined;

  constructor(
    private readonly cell: Cell,
    private readonly session: ISessionContext
  ) {
    this.node.setAttribute('aria-label', 'Portable cell');
    this.node.addEventListener('pointerenter', () => {
      this.hoverTimer = window.setTimeout(() => void this.explain(), HOVER_MS);
    });
    this.node.addEventListener('pointerleave', () => window.clearTimeout(this.hoverTimer));
    this.node.addEventListener('focus', () => void this.explain());
    cell.addClass(CELL_CLASS);
    cell.inputArea?.node.append(this.node);
  }

  dispose(): void {
    this.isDisposed = true;
    window.clearTimeout(this.hoverTimer);
    this.tooltip?.dispose();
    this.node.remove();
    this.cell.removeClass(CELL_CLASS);
  }

  /** Opens the tooltip. Only its title comes from the marker: what workers get depends on what the kernel has run. */
  private async explain(): Promise<void> {
    if (Tooltip.isOpenOn(this.node)) {
      return;
    }
    const { model } = this.cell;
    const title = element('strong', '', markerOf(model)?.setup ? 'Set-up cell' : 'Portable cell');
    const tooltip = new Tooltip(this.node, title, paragraph('Waiting for the kernel…'));
    this.tooltip = tooltip;
    const summary = await summarizeCell(this.session, model.id, textOf(model));
    if (tooltip.isDisposed) {
      return;
    }
    if (summary) {
      tooltip.setContent(title, ...describe(summary));
    } else {
      tooltip.setContent(title, paragraph(this.session.session?.kernel ? NOT_LOADED : 'No kernel is running.'));
    }
  }
}

function describe({ status, module, definitions, globals, remarks }: CellSummary): Node[] {
  const rows: Fact[] = [];
  if (module) {
    rows.push(['Module', element('code', '', module)]);
  }
  if (definitions.length) {
    rows.push(['Defines', nameList(definitions.map(name => ({ name })))]);
  }
  if (definitions.length || globals.length) {
    rows.push(['Takes along', nameList(globals)]);
  }
  return [paragraph(status), facts(rows), ...remarks.map(paragraph)];
}

/** "a (2 MB), b (3 kB) and 4 more". A line never breaks between a name and its size. */
function nameList(items: { name: string; size?: string }[]): Node {
  const list = element('span');
  items.slice(0, MOST_NAMES).forEach(({ name, size }, index) => {
    list.append(index ? ', ' : '', element('code', '', name));
    if (size) {
      list.append(` (${size})`.replaceAll(' ', NO_BREAK_SPACE));
    }
  });
  if (items.length > MOST_NAMES) {
    list.append(` and ${items.length - MOST_NAMES} more`);
  } else if (!items.length) {
    list.append('nothing');
  }
  return list;
}
