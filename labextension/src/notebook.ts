import type { Cell } from '@jupyterlab/cells';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { rendererFactory } from './card';
import { CellWatcher } from './cell';
import { codeCells, findCell, lineOf } from './cells';
import { type Diagnostic, MIME_TYPE, readDiagnostic } from './diagnostic';
import { element, plain } from './dom';
import { Provenance } from './provenance';
import type { Settings } from './settings';

/**
 * Follows one notebook. Squiggles are worked out afresh from the cells' outputs whenever those change, so a reload, a
 * move, a deletion or a clean run needs no handling of its own.
 */
export class NotebookWatcher implements IDisposable {
  isDisposed = false;
  readonly provenance: Provenance;
  private readonly watchers = new Map<Cell, CellWatcher>();
  /** Ids of diagnostics whose code has been edited. Kept here because moving a cell replaces its widget and model. */
  private readonly outdated = new Set<string>();
  private readonly announcer = element('div', 'nbsafe-announcer');
  private refreshIsDue = false;

  constructor(
    readonly panel: NotebookPanel,
    readonly tracker: INotebookTracker,
    readonly settings: Settings
  ) {
    this.provenance = new Provenance(panel.sessionContext);
    this.provenance.changed.connect(this.scheduleRefresh, this);
    panel.content.rendermime.addFactory(rendererFactory(this));
    panel.context.model.cells.changed.connect(this.scheduleRefresh, this);
    panel.sessionContext.iopubMessage.connect(this.announce, this);
    this.announcer.setAttribute('aria-live', 'polite');
    document.body.append(this.announcer);
    this.scheduleRefresh();
  }

  dispose(): void {
    this.isDisposed = true;
    this.watchers.forEach(watcher => watcher.dispose());
    this.watchers.clear();
    this.provenance.dispose();
    this.announcer.remove();
    Signal.clearData(this);
  }

  private scheduleRefresh(): void {
    if (this.refreshIsDue) {
      return;
    }
    this.refreshIsDue = true;
    queueMicrotask(() => {
      this.refreshIsDue = false;
      if (!this.isDisposed) {
        this.watchCells();
        this.underline();
      }
    });
  }

  private watchCells(): void {
    const cells = new Set(codeCells(this.panel.content));
    for (const [cell, watcher] of this.watchers) {
      if (!cells.delete(cell)) {
        watcher.dispose();
        this.watchers.delete(cell);
      }
    }
    for (const cell of cells) {
      const watcher = new CellWatcher(cell, this);
      watcher.diagnosticsChanged.connect(this.scheduleRefresh, this);
      watcher.edited.connect(this.onEdited, this);
      this.watchers.set(cell, watcher);
    }
  }

  private underline(): void {
    const byCell = new Map<Cell, Diagnostic[]>();
    for (const diagnostic of [...this.watchers.values()].flatMap(watcher => watcher.diagnostics)) {
      const { id, location } = diagnostic;
      if (location && !this.outdated.has(id) && !this.provenance.isStale(id)) {
        const cell = findCell(
          this.panel.content,
          location,
          model => lineOf(model, location.line) === location.sourceLine
        );
        if (cell) {
          byCell.set(cell, [...(byCell.get(cell) ?? []), diagnostic]);
        }
      }
    }
    this.watchers.forEach((watcher, cell) => watcher.underline(byCell.get(cell) ?? []));
  }

  private onEdited({ underlined }: CellWatcher): void {
    if (underlined.length) {
      underlined.forEach(({ id }) => this.outdated.add(id));
      this.scheduleRefresh();
    }
  }

  /** Screen readers hear of a diagnostic as it arrives, but not of the saved ones each time the notebook opens. */
  private announce(_: unknown, message: KernelMessage.IMessage): void {
    const diagnostic = KernelMessage.isDisplayDataMsg(message) && readDiagnostic(message.content.data[MIME_TYPE]);
    if (diagnostic) {
      this.provenance.noteArrival(diagnostic.id);
      this.announcer.replaceChildren(`nbsafe ${diagnostic.severity}: ${plain(diagnostic.message)}`);
    }
  }
}
