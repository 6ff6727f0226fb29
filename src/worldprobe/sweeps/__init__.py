"""One study on many subjects, on this machine or on a cluster."""
