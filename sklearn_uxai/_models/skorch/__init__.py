"""The adapter for skorch. It gets torch from `sys.modules`, since any net has imported it."""
