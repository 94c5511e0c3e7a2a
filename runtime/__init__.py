"""What every part needs: seeds, messages, stored formats, memory, process settings and CUDA graphs."""
