/**
 * Follows an open notebook and its code cells, and keeps their badges and squiggles up to date.
 *
 * Squiggles are worked out afresh from the cells' outputs whenever those change, so a reload, a move, a deletion or a
 * clean run needs no handling of its own.
 */

import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';
import { type INotebookTracker, NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { Badge } from './badge';
import { rendererFactory } from './card';
import { codeCells, executionCount, findLocation, textOf } from './cells';
import { type Diagnostic, diagnosticsIn, MIME_TYPE, readDiagnostic } from './diagnostic';
import { element, plain } from './dom';
import type { Host } from './host';
import { reportMarker } from './kernel';
import { markerOf } from './marker';
import { Provenance } from './provenance';
import type { Settings } from './settings';
import { drawSquiggles } from './squiggles';

export class NotebookWatcher implements Host, IDisposable {
  isDisposed = false;
  readonly provenance: Provenance;
  private readonly watchers = new Map<Cell, CellWatcher>();
  /** Ids of diagnostics whose code has been edited. Kept here because moving a cell replaces its widget and model. */
  private readonly outdated = new Set<string>();
  /** Ids of the cells that are, or were, set-up cells. */
  private readonly setupCells = new Set<string>();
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
    panel.sessionContext.iopubMessage.connect(this.onMessage, this);
    NotebookActions.executionScheduled.connect(this.onExecutionScheduled, this);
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

  /** Many changes come at once, as when a notebook opens. One refresh follows them all. */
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

  /** Gives each new code cell a watcher, and ends those whose cells are gone. */
  private watchCells(): void {
    const cells = new Set(codeCells(this.panel.content));
    for (const [cell, watcher] of this.watchers) {
      if (!cells.has(cell)) {
        watcher.dispose();
        this.watchers.delete(cell);
      }
    }
    for (const cell of cells) {
      if (!this.watchers.has(cell)) {
        const watcher = new CellWatcher(cell, this);
        watcher.diagnosticsChanged.connect(this.scheduleRefresh, this);
        watcher.edited.connect(this.onEdited, this);
        this.watchers.set(cell, watcher);
        this.noteIfSetup(cell);
      }
    }
  }

  /** Hands each cell the live diagnostics that point at its code, whichever cell shows their cards. */
  private underline(): void {
    const shown = [...this.watchers.values()].flatMap(watcher => watcher.diagnostics);
    const distinct = new Map(shown.map(diagnostic => [diagnostic.id, diagnostic])); // a cell's copy has its outputs
    const byCell = new Map<Cell, Diagnostic[]>();
    for (const [id, diagnostic] of distinct) {
      const isCurrent = !this.outdated.has(id) && this.provenance.standingOf(id) === 'live';
      const cell = isCurrent && diagnostic.location && findLocation(this.panel.content, diagnostic.location);
      if (cell) {
        byCell.set(cell, [...(byCell.get(cell) ?? []), diagnostic]);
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
  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const diagnostic = KernelMessage.isDisplayDataMsg(message) && readDiagnostic(message.content.data[MIME_TYPE]);
    if (diagnostic) {
      this.provenance.noteArrival(diagnostic.id);
      this.announcer.replaceChildren(`nbsafe ${diagnostic.severity}: ${plain(diagnostic.message)}`);
    }
  }

  private noteIfSetup(cell: Cell): void {
    if (markerOf(cell.model)?.setup) {
      this.setupCells.add(cell.model.id);
    }
  }

  /**
   * Corrects the list of deleted cells that JupyterLab is about to send with a cell, as far as set-up cells go.
   *
   * The kernel withdraws the set-up cells in that list. But JupyterLab leaves out cells that were merged, forgets those
   * deleted while another cell ran, and still lists one whose deletion was undone.
   */
  private onExecutionScheduled(_: unknown, { cell }: { cell: Cell }): void {
    const { content, context } = this.panel;
    if (!content.widgets.includes(cell)) {
      return;
    }
    this.noteIfSetup(cell);
    const present = new Set(codeCells(content).map(({ model }) => model.id));
    const { deletedCells } = context.model;
    const others = deletedCells.filter(id => !this.setupCells.has(id));
    const gone = [...this.setupCells].filter(id => !present.has(id));
    deletedCells.splice(0, deletedCells.length, ...others, ...gone);
  }
}

/** Keeps one code cell's badge and squiggles. A cell that is off screen gets them when it gets its editor. */
class CellWatcher implements IDisposable {
  readonly edited = new Signal<this, void>(this);
  readonly diagnosticsChanged = new Signal<this, void>(this);
  isDisposed = false;

  /** The diagnostics among this cell's outputs. They may point at code in other cells. */
  diagnostics: Diagnostic[];
  /** The diagnostics, from any cell's outputs, that point at code in this one. */
  underlined: Diagnostic[] = [];

  private isMarked: boolean;
  private hasEditor = false;
  private badge: Badge | null = null;

  constructor(
    private readonly cell: Cell,
    private readonly host: Host
  ) {
    const model = cell.model as ICodeCellModel;
    this.diagnostics = diagnosticsIn(model);
    this.isMarked = markerOf(model) !== null;
    model.outputs.changed.connect(this.onOutputsChanged, this);
    model.sharedModel.changed.connect(this.onChanged, this);
    host.settings.changed.connect(this.draw, this);
    void cell.ready.then(() => {
      this.hasEditor = true;
      this.draw();
    });
  }

  underline(diagnostics: Diagnostic[]): void {
    const before = this.underlined;
    if (diagnostics.length !== before.length || diagnostics.some((each, index) => each !== before[index])) {
      this.underlined = diagnostics;
      this.draw();
    }
  }

  dispose(): void {
    this.isDisposed = true;
    this.badge?.dispose();
    Signal.clearData(this);
  }

  private onOutputsChanged(): void {
    const diagnostics = diagnosticsIn(this.cell.model);
    if (diagnostics.length || this.diagnostics.length) {
      this.diagnostics = diagnostics;
      this.diagnosticsChanged.emit();
    }
  }

  private onChanged(_: unknown, change: { sourceChange?: unknown }): void {
    if (!change.sourceChange) {
      return;
    }
    this.edited.emit();
    const { model } = this.cell;
    if (this.isMarked !== (markerOf(model) !== null)) {
      this.isMarked = !this.isMarked;
      this.drawBadge();
      if (executionCount(model) !== null) {
        reportMarker(this.host.panel.sessionContext, model.id, textOf(model));
      }
    }
  }

  private get canDraw(): boolean {
    return this.hasEditor && !this.isDisposed && !this.cell.isDisposed;
  }

  private draw(): void {
    this.drawBadge();
    if (this.canDraw && this.cell.editor) {
      drawSquiggles(this.cell.editor as CodeMirrorEditor, this.host.settings.values.underline ? this.underlined : []);
    }
  }

  private drawBadge(): void {
    if (this.canDraw && this.isMarked && this.host.settings.values.showPortableMark) {
      this.badge ??= new Badge(this.cell, this.host.panel.sessionContext);
    } else {
      this.badge?.dispose();
      this.badge = null;
    }
  }
}
