from django.db import models


class Customer(models.Model):
    # Not an EmailField, so that you can see what becomes of a bad address.
    email = models.CharField(max_length=254)
    welcomed = models.BooleanField(default=False)
    subscribed = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.email


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        PAID = "paid"
        SETTLING = "settling"
        SHIPPED = "shipped"
        DECLINED = "declined"
        REFUNDED = "refunded"

    email = models.EmailField()
    cents = models.PositiveIntegerField(default=1900)
    status = models.CharField(max_length=16, choices=Status, default=Status.PLACED)
    charge_id = models.CharField(max_length=64, blank=True)
    invoice = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"Order {self.pk}"
