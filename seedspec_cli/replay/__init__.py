"""`seedspec replay`: audits receipts."""
