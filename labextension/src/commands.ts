import type { JupyterFrontEnd } from '@jupyterlab/application';
import { type ICommandPalette, Notification } from '@jupyterlab/apputils';
import type { ICellModel } from '@jupyterlab/cells';
import type { INotebookTracker, Notebook } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { modelsOf } from './cells';
import { plain } from './dom';
import { portableIcon } from './icons';
import { addMarker, isEditable, markerOf, removeMarker, SETUP, whyNotMarkable } from './marker';
import type { Settings } from './settings';

/** schema/plugin.json puts it in the cell toolbar. */
const TOGGLE = 'nbsafe:toggle-portable';
const REFUSAL_SHOWN_MS = 8_000;

/** The ids of each notebook's set-up cells that are toggled off. Ids, because moving a cell replaces its model. */
const formerSetups = new WeakMap<Notebook, Set<string>>();

export function addToggleCommand(
  commands: JupyterFrontEnd['commands'],
  tracker: INotebookTracker,
  settings: Settings,
  palette: ICommandPalette | null
): void {
  const activeCell = () => tracker.currentWidget?.content.activeCell?.model;
  const isMarked = () => {
    const cell = activeCell();
    return Boolean(cell && markerOf(cell));
  };

  commands.addCommand(TOGGLE, {
    label: args => (args.toolbar ? '' : 'Toggle Portable Cell'),
    caption: () => (isMarked() ? 'Remove the portable marker' : 'Make this cell portable, so that workers can use it'),
    icon: args => (args.toolbar ? portableIcon : undefined),
    isToggled: isMarked,
    isVisible: () => isPython(activeCell()),
    isEnabled: () => selectedCells(tracker).length > 0,
    execute: () => {
      const notebook = tracker.currentWidget?.content;
      if (notebook) {
        const remove = isMarked();
        for (const cell of selectedCells(tracker)) {
          if (remove) {
            unmark(notebook, cell);
          } else {
            mark(notebook, cell, settings.values.marker);
          }
        }
        queueMicrotask(() => takeFocusBack(notebook)); // the button takes the focus once this has returned
      }
    }
  });
  palette?.addItem({ command: TOGGLE, category: 'Notebook Cell Operations' });
  new ButtonRefresher(tracker, () => commands.notifyCommandChanged(TOGGLE));
}

function mark(notebook: Notebook, cell: ICellModel, marker: string): void {
  const reason = markerOf(cell) ? null : whyNotMarkable(cell, modelsOf(notebook));
  if (reason) {
    Notification.warning(plain(`Not marked. This cell ${reason}.`), { autoClose: REFUSAL_SHOWN_MS });
  } else {
    addMarker(cell, formerSetups.get(notebook)?.delete(cell.id) ? `${marker} ${SETUP}` : marker);
  }
}

function unmark(notebook: Notebook, cell: ICellModel): void {
  if (markerOf(cell)?.setup) {
    formerSetups.set(notebook, (formerSetups.get(notebook) ?? new Set<string>()).add(cell.id));
  }
  removeMarker(cell);
}

/** A toolbar button keeps the focus after a click, and Shift+Enter would press it again instead of running the cell. */
function takeFocusBack({ activeCell, mode }: Notebook): void {
  if (mode === 'edit') {
    activeCell?.editor?.focus();
  } else {
    activeCell?.node.focus({ preventScroll: true });
  }
}

function isPython(cell: ICellModel | undefined): boolean {
  return cell?.type === 'code' && cell.mimeType.includes('python');
}

function selectedCells({ currentWidget }: INotebookTracker): ICellModel[] {
  const selected = currentWidget?.content.widgets.filter(cell => currentWidget.content.isSelectedOrActive(cell)) ?? [];
  return selected.map(cell => cell.model).filter(cell => isPython(cell) && isEditable(cell));
}

/** Keeps the toolbar button in step with the active cell, also when the marker is typed or undone. */
class ButtonRefresher {
  constructor(
    tracker: INotebookTracker,
    private readonly refresh: () => void
  ) {
    tracker.activeCellChanged.connect((_, cell) => this.follow(cell?.model));
  }

  private follow(cell: ICellModel | undefined): void {
    Signal.disconnectReceiver(this);
    cell?.sharedModel.changed.connect(this.refresh, this);
    cell?.mimeTypeChanged.connect(this.refresh, this);
    this.refresh();
  }
}
