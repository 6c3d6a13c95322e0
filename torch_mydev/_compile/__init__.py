"""torch.compile on the device. Inductor imports this by asking torch.mydev for `Scheduling`."""
