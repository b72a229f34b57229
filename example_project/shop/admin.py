from django.contrib import admin

from .models import Customer, Order

admin.site.register(Customer, list_display=["email", "welcomed", "subscribed"])
admin.site.register(Order, list_display=["__str__", "email", "status", "charge_id"])
