import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { ICommandPalette } from '@jupyterlab/apputils';
import type { ICellModel } from '@jupyterlab/cells';
import type { INotebookTracker } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { portableIcon } from './icons';
import { addMarker, isEditable, markerOf, removeMarker } from './marker';
import type { Settings } from './settings';

/** schema/plugin.json puts it in the cell toolbar. */
const TOGGLE = 'nbsafe:toggle-portable';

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
      const remove = isMarked();
      for (const cell of selectedCells(tracker)) {
        if (remove) {
          removeMarker(cell);
        } else {
          addMarker(cell, settings.values.marker);
        }
      }
    }
  });
  palette?.addItem({ command: TOGGLE, category: 'Notebook Cell Operations' });
  new ButtonRefresher(tracker, () => commands.notifyCommandChanged(TOGGLE));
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
