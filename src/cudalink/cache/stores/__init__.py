"""The stores. Each keeps bytes under keys, and knows nothing of builds."""
