"""What everything else speaks of: plain values, with no clock, file or process behind them."""
