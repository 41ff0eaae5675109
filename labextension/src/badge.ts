import type { ISessionContext } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import type { IDisposable } from '@lumino/disposable';

import { button, element, type Fact, facts, prose } from './dom';
import { portableIcon } from './icons';
import { type CellSummary, summarizeCell } from './kernel';
import { markerOf, withoutMarkers } from './marker';
import { Tooltip } from './tooltip';

const CELL_CLASS = 'nbsafe-portable';
const MOST_NAMES = 12;
/** The kernel measures the globals for each tooltip, so a pointer that only passes by must not ask. */
const HOVER_MS = 250;

/** The mark beside a portable cell. Its tooltip asks the kernel each time it opens, so it is never out of date. */
export class Badge implements IDisposable {
  isDisposed = false;
  private readonly node = button('nbsafe-badge', portableIcon.element({ tag: 'span' }), () => void this.explain());
  private tooltip: Tooltip | null = null;
  private opening: number | undefined;

  constructor(
    private readonly cell: Cell,
    private readonly session: ISessionContext
  ) {
    this.node.setAttribute('aria-label', 'Portable cell');
    this.node.addEventListener('pointerenter', () => {
      this.opening = window.setTimeout(() => void this.explain(), HOVER_MS);
    });
    this.node.addEventListener('pointerleave', () => window.clearTimeout(this.opening));
    this.node.addEventListener('focus', () => void this.explain());
    cell.addClass(CELL_CLASS);
    cell.inputArea?.node.append(this.node);
  }

  dispose(): void {
    this.isDisposed = true;
    window.clearTimeout(this.opening);
    this.tooltip?.dispose();
    this.node.remove();
    this.cell.removeClass(CELL_CLASS);
  }

  private async explain(): Promise<void> {
    if (Tooltip.isOpenOn(this.node)) {
      return;
    }
    const { model } = this.cell;
    const introduction = markerOf(model)?.setup
      ? [element('strong', '', 'Set-up cell'), remark('It runs whole, once, in each worker process.')]
      : [element('strong', '', 'Portable cell'), remark('What it defines works in worker processes.')];
    const tooltip = (this.tooltip = new Tooltip(this.node, ...introduction, remark('Waiting for the kernel…')));
    const summary = await summarizeCell(this.session, model.id);
    if (!tooltip.isDisposed) {
      const details = summary ? describe(summary, model.sharedModel.getSource()) : [remark(this.whyNot(summary))];
      tooltip.setContent(...introduction, ...details);
    }
  }

  private whyNot(summary: null | undefined): string {
    if (summary === null) {
      return 'It has not run as a portable cell in this kernel yet.';
    }
    return this.session.session?.kernel
      ? 'nbsafe is not loaded in this kernel. Run `%load_ext nbsafe`, and then this cell.'
      : 'No kernel is running.';
  }
}

function describe({ module, definitions, globals, remarks = [], source: ran }: CellSummary, source: string): Node[] {
  const rows: Fact[] = module ? [['Module', element('code', '', module)]] : [];
  if (definitions.length || !remarks.length) {
    rows.push(['Defines', names(definitions.map(name => ({ name })))], ['Takes along', names(globals)]);
  }
  const edited = withoutMarkers(ran).trim() !== withoutMarkers(source).trim();
  const sentences = edited ? [...remarks, 'Edited since it ran. Run it again to bring workers up to date.'] : remarks;
  return [facts(rows), ...sentences.map(remark)];
}

function names(items: { name: string; size?: string }[]): Node {
  const shown = items
    .slice(0, MOST_NAMES)
    .flatMap(({ name, size }, index) => [
      index ? ', ' : '',
      element('code', '', name),
      size ? `\u00a0(${size.replace(' ', '\u00a0')})` : ''
    ]);
  const rest = items.length > MOST_NAMES ? ` and ${items.length - MOST_NAMES} more` : '';
  return element('span', '', ...shown, items.length ? rest : 'nothing');
}

function remark(text: string): Node {
  return element('p', '', prose(text));
}
