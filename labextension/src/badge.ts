import type { ISessionContext } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import type { IDisposable } from '@lumino/disposable';

import { button, element, type Fact, facts } from './dom';
import { portableIcon } from './icons';
import { type CellSummary, summarizeCell } from './kernel';
import { markerOf } from './marker';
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
      tooltip.setContent(...introduction, ...describe(summary, model.sharedModel.getSource()));
    }
  }
}

function describe(summary: CellSummary | null, source: string): Node[] {
  if (!summary) {
    return [remark('It has not run as a portable cell in this kernel yet.')];
  }
  const rows: Fact[] = [];
  if (summary.module) {
    rows.push(['Module', element('code', '', summary.module)]);
  }
  rows.push(['Defines', names(summary.definitions.map(name => ({ name })))], ['Takes along', names(summary.globals)]);
  const edited = summary.source.trim() !== source.trim();
  return [facts(rows), ...(edited ? [remark('Edited since it ran. Run it again to bring workers up to date.')] : [])];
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
  return element('p', '', text);
}
